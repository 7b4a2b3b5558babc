"""What `resolve` reads of a model. A sweep's jobs share one reader, since the tokenizer and the sizes load slowly."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from runner.config.sections.model import ModelConfig
from runner.models.base.spec import BaseModelSpec
from runner.specs.from_config import tokenizer_spec

if TYPE_CHECKING:
    from runner.models.shape import ModelShape

T = TypeVar("T")


class ModelFiles:
    def __init__(self) -> None:
        self._read: dict[tuple[object, str], Any] = {}

    def config(self, start: BaseModelSpec) -> dict[str, Any]:
        return self._once(BaseModelSpec.read_config, start)

    def tokenizer(self, model: ModelConfig) -> Any:
        from runner.rendering.tokenizer import load_tokenizer

        return self._once(load_tokenizer, tokenizer_spec(model))

    def shape(self, start: BaseModelSpec, trust_remote_code: bool) -> "ModelShape":
        from runner.models.shape import read_shape

        return self._once(read_shape, start, trust_remote_code)

    def _once(self, read: Callable[..., T], *arguments: object) -> T:
        if (key := (read, repr(arguments))) not in self._read:
            self._read[key] = read(*arguments)
        return self._read[key]
