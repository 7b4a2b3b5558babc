"""The `kernels` section."""

from dataclasses import dataclass

from runner.core.options import option

MODES = ("auto", "on", "off")
KERNELS = ("head", "lora", "swiglu", "rms_norm", "rope", "onednn", "native")


@dataclass(kw_only=True)
class KernelsConfig:
    """`auto`: on where it applies and gains. `on`: refuse the run if it cannot apply. `off`: plain PyTorch."""

    all: str = option("auto", choices=MODES)  # stands in for each key below that is left at auto
    head: str = option("auto", choices=MODES)
    lora: str = option("auto", choices=MODES)
    swiglu: str = option("auto", choices=MODES)
    rms_norm: str = option("auto", choices=MODES)
    rope: str = option("auto", choices=MODES)
    onednn: str = option("auto", choices=MODES)
    native: str = option("auto", choices=MODES)

    def mode(self, kernel: str) -> str:
        own: str = getattr(self, kernel)
        if kernel == "native" and self.all == "on":  # which must go on working where there is no C compiler
            return own
        return self.all if own == "auto" else own
