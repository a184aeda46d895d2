"""Which variables and flags may be written to a file with their values.

No list of secret names is ever complete, so a variable's value is recorded only if the variable is
known to affect the server. Any other is withheld: files hold its name alone.
"""

import re
from collections.abc import Collection, Mapping

SECRET_NAME = re.compile(
    r"^(?!GGML_OPENVINO_)(.*_)?"  # Two of that backend's settings would match.
    r"((API)?KEYS?|TOKEN|SECRETS?|PASS(WORD|WD)?|AUTH|CREDENTIALS?)(_|\d*$)",
    re.IGNORECASE,
)
"""Names that suggest a secret: a second guard, for one that begins like a driver's setting."""

_TUNING_VARIABLES = (
    # What llama.cpp reads, apart from the variables that stand for flags.
    r"(GGML|MTMD|SPACEMIT)_\w+|AGX_RELAX_CDM_CTXSTORE_TIMEOUT",
    r"LLAMA_(\w+_(DISABLE|DEBUG)|(\w+_)?TRACE|DFLASH_DEV|DSV41_SPARSE|MEDIA_MARKER|SET_ROWS)",
    r"LLAMA_(MOE_RANDOM_ROUTING|SERVER_(DEBUG_FAKE_TIMING|SLOTS_N_DIFF)|CHAT_TEMPLATE_KWARGS)",
    # Threads, BLAS, the allocator and the loader.
    r"(OMP|KMP|GOMP|MKL|OPENBLAS|BLIS|VECLIB|DNNL|ONEDNN|MALLOC)_\w+",
    r"GLIBC_TUNABLES|(DY)?LD_LIBRARY_PATH|LD_PRELOAD",
    r"[A-Z]+_VISIBLE_DEVICES",
    # NVIDIA.
    r"(NCCL|CUBLAS|CUDA_(MPS|CACHE|MANAGED|MODULE))_\w+|NVIDIA_TF32_OVERRIDE",
    r"CUDA_(DEVICE_(ORDER|MAX_CONNECTIONS)|SCALE_LAUNCH_QUEUES|LAUNCH_BLOCKING)",
    r"CUDA_(FORCE|DISABLE)_PTX_JIT|__NV_PRIME_RENDER_OFFLOAD|__VK_LAYER_NV_optimus",
    # AMD.
    r"(HSA|HIP|ROCR|ROCBLAS|HIPBLASLT|RCCL)_\w+|AMD_(VULKAN_ICD|SERIALIZE_\w+|DIRECT_DISPATCH)",
    r"GPU_(MAX_(HW_QUEUES|HEAP_SIZE|ALLOC_PERCENT)|DEVICE_ORDINAL)",
    # Intel.
    r"(SYCL|ZES|ZE|UR_L0)_\w+|ONEAPI_DEVICE_SELECTOR",
    # The Vulkan loader, and Mesa.
    r"VK_(\w*(DRIVER|ICD|LAYER)\w*|LOADER_\w+)",
    r"(MESA_(VK|SHADER)|RADV|ACO|ANV|NVK)_\w+|DRI_PRIME|LP_NUM_THREADS",
)
_TUNING = re.compile("|".join(_TUNING_VARIABLES))
_OF_TORCH = re.compile(
    r"(VLLM|PYTORCH|TORCH(INDUCTOR|DYNAMO)?|TRITON|GLOO|CCL)_\w+(?<!_URL)(?<!_SERVER)|HF_HUB_OFFLINE"
)
_FOLDERS = re.compile(
    r"HOME|PATH|TMPDIR|APPDATA|XDG_(CONFIG|CACHE)_HOME|LLAMA_CACHE|(CUDA|ROCM)_(HOME|PATH)"
    r"|(VLLM|TRITON|TORCHINDUCTOR)_CACHE_(ROOT|DIR)"
)


def is_tuning_variable(name: str) -> bool:
    """Return True if the variable changes how the server or a GPU driver works."""
    return bool(_TUNING.fullmatch(name)) and not SECRET_NAME.search(name)


def is_torch_variable(name: str) -> bool:
    """Return True if the variable changes how vLLM, or a library under it, works."""
    return bool(_OF_TORCH.fullmatch(name)) and not SECRET_NAME.search(name)


def is_recordable(name: str) -> bool:
    """Return True if the variable is a tuning variable, or says where the server finds files."""
    return is_tuning_variable(name) or is_torch_variable(name) or bool(_FOLDERS.fullmatch(name))


def names_a_folder(name: str) -> bool:
    """Return True if the variable's value holds paths, and so is for one file system."""
    return bool(_FOLDERS.fullmatch(name) or re.fullmatch(r"(DY)?LD_\w+|VK_\w+_FILE(NAME)?S", name))


def without_variables(env: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in names}
