"""Errors that a change to the program fixes."""

from ddplab._logs.known_errors.entry import ONLY_LOGS, ONLY_RUNS, KnownError

UNUSED_PARAMETERS = "Expected to have finished reduction in the prior iteration"
_REHEARSE = "On a laptop, `ddplab run --cpu` finds the line that made such a CPU tensor."
WITHOUT_A_GPU = (
    "not compiled with CUDA",
    "doesn't have NCCL built in",
    r"'torch\._C' has no attribute '_cuda_",
    "Found no NVIDIA driver",
    "No CUDA GPUs are available",
    "Tried to instantiate dummy base class",
    "without ATen_cuda library",
    "only works? with GPU modules",
    "Cannot access accelerator device",
    "CUDAAccelerator",
    "No supported gpu backend",
    "requires CUDA",
)

MISMATCH = KnownError(
    ("Detected mismatch between collectives on ranks",),
    "With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch compares the ranks' calls before it makes them. "
    "Every rank of a group must make the same calls, in the same order, with the same shapes.",
    "look for a collective under an `if` or in a loop of uneven length, or for tensors whose "
    "size depends on the rank's data. `ddplab run --cpu` shows where the ranks part.",
    "06",
    holds_in=ONLY_LOGS,
)

ERRORS = (
    KnownError(
        (
            r"Can't (?:pickle|get) local object (?:'[^'\n]{0,200}'|<\w+ [^\s]{1,200}[^>\n]{0,30}>)",
            "Can't pickle <function .{0,200}?>",
        ),
        "Spawn pickles what it sends to a process, and pickle stores a function by its name. A "
        "lambda, or a decorator's inner function, has no name that can be imported.",
        "make it an nn.Module or a function at the top level of a file.",
        "08",
    ),
    KnownError(
        (
            r"Can't get attribute '[^'\n]{0,200}' on <module '__(?:mp_)?main__'",
            r"module '__(?:mp_)?main__' has no attribute '(?!__)\w{1,200}'",  # Python 3.14
        ),
        "A spawned process imports the main module afresh, so it lacks what a notebook cell or "
        'the block under `if __name__ == "__main__"` defined.',
        "move that definition into a file, and import it.",
        "08",
    ),
    KnownError(
        (
            "Tensors must be CUDA and dense",
            "No backend type associated with device type cpu",
        ),
        "NCCL takes only dense CUDA tensors. The usual offender is on the CPU, because it came "
        "from NumPy or was made without a device.",
        'move it to this rank\'s GPU, or make the group with backend="cpu:gloo,cuda:nccl".',
        "08",
        from_a_log=_REHEARSE,
    ),
    KnownError(
        (
            r"Expected all tensors to be on the same device, but (?![^\n]{0,90}cpu)"
            r"[^\n]{0,60}cuda:\d+[^\n]{0,60}?cuda:\d+",
        ),
        "One operation was given tensors on two different GPUs.",
        'call `torch.cuda.set_device(local_rank)` first, and look for a fixed "cuda:0", a '
        "`torch.load` without `map_location`, or a `device_map` that spreads the model.",
        "08",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            "Expected all tensors to be on the same device"
            r"(?!, but (?![^\n]{0,90}cpu)[^\n]{0,60}cuda:\d+[^\n]{0,60}?cuda:\d)",
        ),
        "`.to(device)` moves parameters, buffers and submodules. A batch, a tensor made without "
        "a device or kept in a plain attribute, and a metric in a plain list or dict stay behind.",
        "move that tensor to this rank's GPU. If it is the model's, register it as a buffer, or "
        "create the metric in `__init__`, as an nn.Module or inside an nn.ModuleDict.",
        "08",
        from_a_log=_REHEARSE,
    ),
    KnownError(
        ("Cannot re-initialize CUDA in forked subprocess",),
        "CUDA was started in a process that then forked, and does not work in the copy.",
        "keep CUDA out of datasets and out of the parent, or use the spawn start method.",
        "09",
    ),
    KnownError(
        (
            r"Duplicate GPU detected ?: rank \d+ and rank \d+",
            "Multiple Ranks are using the same GPU",
        ),
        "NCCL takes one GPU a rank, and two ranks chose the same one.",
        "call `torch.cuda.set_device(local_rank)` first, and start no more ranks than GPUs.",
        "09",
    ),
    KnownError(
        ("CUDA error: invalid device ordinal",),
        "The process asked for a GPU number that it cannot see.",
        "start no more ranks on a node than CUDA_VISIBLE_DEVICES leaves GPUs, and choose the GPU "
        "by LOCAL_RANK, not by RANK.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("error: unrecognized arguments: --local[-_]rank",),
        "`torch.distributed.launch` and DeepSpeed's launcher pass this flag to the script. Since "
        "torch 2.0 the former spells it --local-rank.",
        'accept both --local-rank and --local_rank, or use torchrun and os.environ["LOCAL_RANK"].',
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (
            r"error: unrecognized arguments: (?!--local[-_]rank)[^\n]{1,100}",
            r"error: the following arguments are required: [^\n]{1,100}",
        ),
        "The script refused its command line.",
        "correct the arguments. The launcher's own go before the script's name.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        (UNUSED_PARAMETERS,),
        "DDP waits for a gradient of every parameter, and the last loss did not use them all.",
        "use or freeze those parameters, or pass `find_unused_parameters=True`.",
        "03",
        from_a_log="If that is set already, see that every output of forward() reaches the loss.",
    ),
    KnownError(
        (
            "Expected to mark a variable ready only once",
            r"Parameter at index \d+ (?:with name \S{1,200} )?has been marked as ready twice",
        ),
        "DDP got a second gradient for one parameter in one step. Reentrant activation "
        "checkpointing does that, and so does a parameter that is used outside forward().",
        "checkpoint with `use_reentrant=False`, and use parameters only inside the wrapped "
        "forward(). If every step has the same graph, `static_graph=True` also allows it.",
        "03",
    ),
    KnownError(
        (
            r"DDP expects same model across all ranks, but Rank \d+ has \d+ params, while rank \d+ "
            r"has inconsistent [1-9]\d{0,5} params",
            "appears not to match (?:sizes|strides) of the same param in process 0",
        ),
        "DDP's constructor compares the ranks' trainable parameters, and they differ. The same "
        "shows if its check met another collective, which only some ranks made.",
        "build and freeze the model alike on every rank, and let all ranks wrap it at the same "
        "point. Look for a size that comes from the rank's own data.",
        "03",
        holds_in=ONLY_LOGS,
    ),
    MISMATCH,
    KnownError(
        (
            r"op\.preamble\.length <= op\.nbytes",
            r"op\.nread == op\.preamble\.nbytes",  # gloo's libuv transport, as on macOS
        ),
        "Gloo received a message of another size than it expected: the ranks' shapes or dtypes "
        "differ, or two different calls met.",
        "gather the sizes, pad, gather and trim. `ddplab run` shows which calls met.",
        "06",
    ),
    KnownError(
        (
            r"message truncated : receiving \d+ bytes instead of \d+",
            "Mismatched collective detected",
        ),
        "NCCL received something other than it expected: the ranks' calls or sizes differ, or "
        "their NCCL settings do.",
        "run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which compares the calls, and give all nodes "
        "the same NCCL version and NCCL_ variables.",
        "06",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("CUDA error: device-side assert triggered",),
        "A GPU kernel's own check failed, most often on an index or a label that is out of "
        "range. Kernels run later than their line, so the traceback may show a later one.",
        "read the `Assertion ... failed` line above it. For the true line, run with "
        "CUDA_LAUNCH_BLOCKING=1, or on the CPU.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        ("an illegal memory access was encountered",),
        "A GPU kernel used memory that is not its own. Kernels run later than their line, so "
        "whoever reports it, NCCL's watchdog included, need not be at fault.",
        "find the kernel with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer. If it is always the "
        "same GPU, look for Xid errors in `dmesg`.",
        holds_in=ONLY_LOGS,
    ),
    KnownError(
        WITHOUT_A_GPU,
        "",
        "this needs a GPU. `ddplab run --cpu` gives the script pretend ones.",
        holds_in=ONLY_RUNS,
    ),
    KnownError(
        ("default process group twice",),
        "",
        "launch() and %%ranks have made the default group already. Remove init_process_group, or "
        "put it under `if not dist.is_initialized()`.",
        holds_in=ONLY_RUNS,
    ),
    KnownError(
        ("ranks, but ddplab started",), "", "make the two numbers agree.", holds_in=ONLY_RUNS
    ),
    KnownError(
        ("cannot be pickled",),
        "",
        "return plain data: tensors, numbers, lists, dicts or a model.",
        holds_in=ONLY_RUNS,
    ),
)
