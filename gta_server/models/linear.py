"""Linear layers whose weights are packed once for the hardware.

Generation is bound by reading the weights, so their width and layout decide its speed. The int8
and bf16 layers give a row the same bits alone and in any batch, which keeps streams independent.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gta_server.errors import SetupError

Linear = Callable[[Tensor], Tensor]
"""Maps fp32 [rows, inputs] to fp32 [rows, outputs]."""

LinearFactory = Callable[[Tensor, Tensor], Linear]
"""Builds a layer from its weight [outputs, inputs] and bias [outputs]."""

CALIBRATION_TEXT = (
    "The council met on Tuesday, 14 March, and voted 7-2 to rebuild the old harbour bridge. "
    '"We can\'t wait another year," said the mayor, who expects the work to cost $3.5 million.\n\n'
    "Honestly? I think you're wrong, and it was a stupid idea from the start! She laughed, "
    "shut the door and walked home through the rain.\n"
    "def mean(values):\n    return sum(values) / len(values)  # see https://example.org/docs\n"
    "Cells divide by mitosis; each one keeps a full copy of its DNA. Café, naïve, 你好 :)"
)
"""A model's first input: varied text from which int8 layers learn each channel's range."""

_ACTIVATION_ZERO = 128
_WEIGHT_ZERO = torch.zeros(1, dtype=torch.long)


class PlainLinear:
    """torch's own kernel: for CUDA and for training, since gradients pass through it."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
        self.bias = bias.to(dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x.to(self.weight.dtype), self.weight, self.bias).float()


class PackedLinear:
    """fp32 or bf16 weights in oneDNN's blocked layout."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), 16)
        self.bias = bias.to(dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.bias.dtype)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return y.float()


class Int8Linear:
    """int8 weights with a scale per output, and 8-bit inputs with a scale per row.

    A few input channels of a transformer are hundreds of times larger than the rest, and would
    use up a row's whole range. So the first input calibrates the layer: each channel's centre moves
    into the bias, and part of its spread into the weights (SmoothQuant, Xiao et al. 2023).
    """

    def __init__(self, weight: Tensor, bias: Tensor, *, lone_rows: bool) -> None:
        """`lone_rows` keeps the weights in a second layout, in which one row is a third faster."""
        self._uncalibrated: Tensor | None = weight
        self._lone_rows = lone_rows
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._uncalibrated is not None:
            self._calibrate(self._uncalibrated, x)
            self._uncalibrated = None
        x = torch.addcmul(self.input_shift, x, self.input_scale)
        peak = x.abs().amax(dim=-1, keepdim=True)  # [rows, 1]
        # Unsigned, because oneDNN has no fast kernel for signed inputs on most CPUs. The cast
        # truncates, so the extra half rounds.
        codes = torch.addcdiv(self.rounding_zero, x, peak, value=127).to(torch.uint8)
        if self._lone_rows and codes.shape[0] == 1:
            # The sums are exact integers on both paths, so the bits are the same.
            product = torch._int_mm(codes, self.plain).sub_(self.zero_sums) * self.weight_scale
        else:
            product = _int8_matmul(codes, self.weight, self.weight_scale)
        return torch.addcmul(self.bias, product, peak)

    def _calibrate(self, weight: Tensor, sample: Tensor) -> None:
        centre = sample.median(dim=0).values
        spread = (sample - centre).square().mean(dim=0).sqrt()
        # A channel that the sample leaves quiet may be loud on other text.
        spread = spread.clamp(min=max(float(spread.median()), 1e-6))
        smoothing = (spread / weight.norm(dim=0).clamp(min=1e-6)).sqrt()
        self.input_scale, self.input_shift = 1 / smoothing, -centre / smoothing
        self.rounding_zero = torch.tensor(_ACTIVATION_ZERO + 0.5)
        self.bias = self.bias + weight @ centre

        weight = weight * smoothing
        step = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)).clamp(min=1e-12) / 127
        codes = weight.div_(step[:, None]).round_().to(torch.int8).contiguous()
        self.weight = torch.ops.onednn.qlinear_prepack(codes, None)
        self.weight_scale = step / 127
        if self._lone_rows:
            self.plain = codes.T
            self.zero_sums = _ACTIVATION_ZERO * codes.sum(dim=1, dtype=torch.int32)


def _int8_matmul(codes: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    product: Tensor = torch.ops.onednn.qlinear_pointwise.default(
        codes, 1.0, _ACTIVATION_ZERO, weight, weight_scale, _WEIGHT_ZERO,
        None, 1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip
    return product


@dataclass(frozen=True)
class Backend:
    """Where models run, and how wide their linear layers are."""

    device: torch.device
    precision: str
    trainable: bool = False
    decoding: bool = False
    """Whether most passes may have a single row."""

    @classmethod
    def choose(
        cls, device: str = "auto", precision: str = "auto", *, trainable: bool = False
    ) -> "Backend":
        """The fastest backend that the arguments allow."""
        target = _find_device(device)
        available = [
            name
            for name, usable in (
                ("int8", target.type == "cpu" and not trainable and _has_int8()),
                ("bf16", _has_bf16(target)),
                ("fp32", True),
            )
            if usable
        ]
        if precision != "auto" and precision not in available:
            raise SetupError(
                f"this {target.type} device has no {precision} support; "
                f"set --precision to {' or '.join(available)}"
            )
        return cls(target, available[0] if precision == "auto" else precision, trainable)

    @property
    def exact(self) -> bool:
        return self.precision == "fp32"

    def linear(self, weight: Tensor, bias: Tensor) -> Linear:
        weight, bias = weight.detach().to(self.device), bias.detach().to(self.device)
        if self.precision == "int8":
            # Without this, torch's kernel for the second layout is a plain loop.
            has_kernel = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
            return Int8Linear(weight, bias, lone_rows=self.decoding and has_kernel)
        dtype = torch.float32 if self.exact else torch.bfloat16
        if self.device.type == "cpu" and _has_onednn() and not self.trainable:
            return PackedLinear(weight, bias, dtype)
        return PlainLinear(weight, bias, dtype)


def _find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in known:
        raise SetupError(f"there is no device {name!r}; this machine has {', '.join(known)}")
    return torch.device(name)


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available())


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return native and _has_onednn() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _has_int8() -> bool:
    """Without VNNI, oneDNN's int8 sums saturate at 16 bits, so try the largest product."""
    if not _has_onednn() or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.ops.onednn.qlinear_prepack(torch.full((64, 64), 127, dtype=torch.int8), None)
    product = _int8_matmul(torch.full((1, 64), 255, dtype=torch.uint8), weight, torch.ones(64))
    return bool((product == 64 * 127 * 127).all())
