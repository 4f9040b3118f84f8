"""The private names of torch and Python that ddplab depends on, as "module:attribute".

Any release may rename one of them. A test looks up every name in this file, so a new version of
torch fails there, with the missing name. Two more sorts of private name are listed elsewhere: the
operators in operators.py, and the functions that we recognise on the stack, mostly in
call_sites.py.
"""

import functools
import pkgutil
from typing import Any

_C10D = "torch.distributed.distributed_c10d:"
_DDP = "torch.nn.parallel:DistributedDataParallel."

# Process groups. Both init_process_group and new_group call CREATE_GROUP, so a patch there works
# even for a script that has imported those two functions by name.
CREATE_GROUP = _C10D + "_new_process_group_helper"
DEFAULT_TIMEOUT = _C10D + "_get_default_timeout"
WORLD = _C10D + "_world"
OBJECT_DEVICE = _C10D + "_get_object_coll_device"
CREATE_STORE = "torch.distributed.rendezvous:_create_c10d_store"  # used for env:// and tcp://

# Collectives, and waiting for them
DISPATCH_KEY = "torch._C:DispatchKey"
KEYS_AFTER = "torch._C:_dispatch_keyset_full_after"
SCHEMA = "torch._C:_get_schema"
ALL_OPERATORS = "torch._C:_dispatch_get_all_op_names"
BACKWARD_PASS = "torch._C:_current_graph_task_id"  # It returns -1 outside backward().
AFTER_BACKWARD = "torch.autograd:Variable._execution_engine.queue_callback"
WAIT_TENSOR = "torch:ops._c10d_functional.wait_tensor.default"
FUTURE = "torch._C:Future"  # Work.get_future() returns this base class of torch.futures.Future.
FAKE_WORK = "torch._C:_distributed_c10d.FakeWork"  # It overrides Work.wait().
SOURCE_RANK = "torch.distributed:Work._source_rank"
BROADCAST_BUFFERS = "torch.distributed:_broadcast_coalesced"

# Training. We patch the methods that run before and after DDP's forward pass, because a wrapper
# around forward() itself would get in the way of torch.compile.
BEFORE_FORWARD = _DDP + "_pre_forward"
AFTER_FORWARD = _DDP + "_post_forward"
FSDP_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
BEFORE_SHARDED_FORWARD = FSDP_STATE + "._root_pre_forward"
NEXT_BATCH = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
NEXT_INDICES = "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index"
_FETCH = "torch.utils.data._utils.fetch:"
FETCH_BY_INDEX = _FETCH + "_MapDatasetFetcher.fetch"
FETCH_FROM_STREAM = _FETCH + "_IterableDatasetFetcher.fetch"
NORMS = "torch:_foreach_norm"
CALL_MODULE = "torch.nn:Module._call_impl"
HAS_KERNEL = "torch._C:_dispatch_has_kernel_for_dispatch_key"
IS_WRAPPED = "torch._C:_functorch.is_functorch_wrapped_tensor"
FRAME_ACTION = "torch._C:_dynamo.eval_frame._FrameAction"
FRAME_STRATEGY = "torch._C:_dynamo.eval_frame._FrameExecStrategy"
SET_FRAME_STRATEGY = "torch._C:_dynamo.eval_frame.set_code_exec_strategy"

# Files that torch writes from C++. torch.save and torch.export.save both use OPEN_ARCHIVE.
OPEN_ARCHIVE = "torch._C:PyTorchFileWriter.__init__"
SAVE_SCRIPT_MODULE = "torch._C:ScriptModule.save"

# Simulated GPUs
BACKEND_OF = "torch.distributed:ProcessGroup._get_backend"
PARSE_DEVICE = "torch._C:_nn._parse_to"
MODES = "torch.overrides:_get_current_function_mode_stack"
WITHOUT_MODES = "torch._C:DisableTorchFunction"
RUN_BACKWARD = "torch.autograd:_engine_run_backward"
DEVICE_CONTEXTS = "torch.utils._device:"
FACTORIES = DEVICE_CONTEXTS + "_device_constructors"
LEAVES = "torch.utils._pytree:tree_leaves"
MOVE_INPUTS = "torch.distributed.utils:_to_kwargs"
CHECK_SYNC_BATCH_NORM = _DDP + "_passing_sync_batchnorm_handle"
CHECK_FSDP_SYNC = "torch.distributed.fsdp._init_utils:_check_module_states_for_sync_module_states"
OFFLOAD_FSDP = "torch.distributed.fsdp._flat_param:FlatParamHandle.to_cpu"
UNPICKLE_TENSOR = "torch._utils:_rebuild_tensor"
FLAGS_TO_SAVE = "torch._utils:get_tensor_metadata"
RESTORE_FLAGS = "torch._utils:set_tensor_metadata"
HAS_NO_AMP = "torch.cuda.amp.common:amp_definitely_not_available"

# The default random generators
NUMPY_GENERATOR = "numpy.random.mtrand:_rand"
PYTHON_GENERATOR = "random:_inst"

# Python
RUN_THREAD = "threading:Thread._bootstrap_inner"  # Thread.start() waits until this is running.
JOIN_THREADS = "threading:_shutdown"
RUN_EXIT_HANDLERS = "atexit:_run_exitfuncs"
RUN_MODULE = "runpy:_run_module_as_main"
PROCESS_CONFIG = "multiprocessing.process:_current_process._config"
FINALIZERS = "weakref:finalize._registry"


@functools.cache
def get(name: str) -> Any:
    """Resolve "module:attribute". Raises AttributeError or ImportError if it is missing.

    The result is cached, so a patch that comes after the first look-up does not show here.
    """
    return pkgutil.resolve_name(name)
