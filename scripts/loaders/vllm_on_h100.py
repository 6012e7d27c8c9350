"""vLLM's own loading code, on a machine with no GPU.

vLLM is told that it has an H100, so it picks the kernels that it would pick there, and they check
the shapes that they are given. Only the last step is left out, in which a kernel repacks its
weights. Import this before anything of vLLM's.
"""

import json
import os
import sys
import tempfile
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import torch

EMPTY = torch.empty

os.environ |= {"VLLM_LOGGING_LEVEL": "CRITICAL", "VLLM_NO_USAGE_STATS": "1", "VLLM_PLUGINS": ""}
# With this, vLLM imports Triton though it finds no driver.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
for extension in "_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C":
    sys.modules[f"vllm.{extension}"] = types.ModuleType("no kernels")

import humming.device  # noqa: E402
import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


def constant(value: object) -> Any:
    return staticmethod(lambda *_, **__: value)


class H100(NonNvmlCudaPlatform):  # type: ignore[misc]
    device_type, dist_backend = "cpu", "gloo"
    get_device_capability = constant(DeviceCapability(9, 0))
    get_device_name = constant("NVIDIA H100")
    get_device_total_memory = constant(80 << 30)
    num_compute_units = constant(132)
    device_count = constant(1)
    is_pin_memory_available = is_arch_support_pdl = is_integrated_gpu = constant(False)
    import_kernels = constant(None)


vllm.platforms.current_platform = H100()
torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": constant(None)})
torch.cuda.get_device_capability = constant((9, 0))
for query in "fp8", "block_fp8":
    setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{query}", lambda _: True)
torch.ops._C.cutlass_group_gemm_supported = lambda _: True
torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda _: False
# Layers look their kernels up when they are built, and call them only when they run.
find_op = torch._ops._OpNamespace.__getattr__


def quantize_to_fp8(output: Any, values: Any, scale: Any, _: object) -> None:
    """The one kernel that loading needs, to bring joined layers to one scale."""
    output.copy_((values.float() / scale).clamp(-448, 448))


def find_or_invent_op(space: Any, name: str) -> Any:
    try:
        return find_op(space, name)
    except AttributeError:
        if space.name not in ("_C", "_moe_C") or name.startswith("__"):
            raise
        return types.SimpleNamespace(default=None, out=None)


from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader, utils  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.model_executor.models.transformers.base import Base  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

torch._ops._OpNamespace.__getattr__ = find_or_invent_op
humming.device.DeviceInfo._get_value = constant(
    types.SimpleNamespace(sm_version=90, sm_major=9, sm_minor=0, sm_count=132, name="NVIDIA H100")
)
torch.ops._C.static_scaled_fp8_quant = Mock(side_effect=quantize_to_fp8)
# This would change transformers' own classes for the rest of the process.
Base._decorate_cls_for_torch_compile = constant(None)
registry._run_in_subprocess = lambda function: function()


@contextmanager
def loaded(folder: Path) -> Iterator[Any]:
    """A model after `load_weights`, with its config current."""
    chosen = json.loads((folder / "config.json").read_text())
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=32,
        attention_backend="TRITON_MLA" if "kv_lora_rank" in chosen else "TRITON_ATTN",
        dtype="bfloat16",
        use_tqdm_on_load=False,
    ).create_engine_config()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        tempfile.TemporaryDirectory() as meeting,
    ):
        distributed.init_distributed_environment(1, 0, f"file://{meeting}/store", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            # A parameter that is never loaded then holds the same in every model.
            with patch("torch.empty", lambda *sizes, **more: EMPTY(*sizes, **more).zero_()):
                model = utils.initialize_model(config)
            get_model_loader(config.load_config).load_weights(model, config.model_config)
            yield model
        finally:
            # transformers takes another path while there is a process group.
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
