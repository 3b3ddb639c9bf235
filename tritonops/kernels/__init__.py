"""The Triton kernels and their launch plans. Private: use the operators.

Operators reach plans through this namespace, which is empty where Triton is not installed.
"""

from tritonops._backend import HAS_TRITON

if HAS_TRITON:
    from tritonops.kernels.copy_plan import CopyPlan as CopyPlan
    from tritonops.kernels.copy_tiles import Move as Move
    from tritonops.kernels.copy_tiles import Rows as Rows
    from tritonops.kernels.max_abs_grad import MaxAbsGradPlan as MaxAbsGradPlan
    from tritonops.kernels.reduce_plan import ReducePlan as ReducePlan
    from tritonops.kernels.ring_plan import DrawPlan as DrawPlan
    from tritonops.kernels.ring_plan import plan_append as plan_append
    from tritonops.kernels.ring_plan import plan_update as plan_update
    from tritonops.kernels.scatter import ScatterPlan as ScatterPlan
    from tritonops.kernels.sequence_plan import InsertPlan as InsertPlan
    from tritonops.kernels.sequence_plan import plan_sampling as plan_sampling
