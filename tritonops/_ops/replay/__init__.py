"""The operators under `ReplayBuffer`. They are private, and trust it to pass tensors that fit.

state.py                     the buffer's state, and fields.py its stores
writing.py, sampling.py      the operators
reference.py, on_cpu.py      what they do in plain torch, and quicker in NumPy
add/, extend/, draw/         their plans and kernels
keys/                        the operators that give keys, or overwrite steps by them
"""
