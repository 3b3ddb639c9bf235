"""Adding one step, ending episodes and setting priorities, on the kernels."""
