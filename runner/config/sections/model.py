"""The `model` section."""

from dataclasses import dataclass

from runner.core.options import option


@dataclass
class ModelConfig:
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = option(None, source=True)
    chat_template: str | None = option(None, source=True)
    attention: str = option("auto", choices=("auto", "sdpa", "flex", "flash", "eager"), incidental=True)
    trust_remote_code: bool = option(False, source=True)
    # These two make the result depend on how rows are packed, so they are off unless asked for.
    keep_dropout: bool = False
    router_aux_loss_coef: float = option(0.0, at_least=0)
    new_tokens: list[str] = option(list)
    eos_token: str | None = option(None, source=True)
    pad_token: str | None = option(None, source=True)
    stop_tokens: list[str] = option(list, source=True)
    # Adds a chosen template's control tokens, and trains those that the model never learned.
    auto_tokens: bool = option(True, formerly=False)
    # auto: that of `init_from` if it has one. None: that of `path`. The data's fingerprint holds its content.
    tokenizer: str | None = option("auto", source=True, incidental=True, formerly=None)
    # Those of new_tokens that are part of a message's text, although the template writes them too.
    markup_tokens: list[str] = option(list)

    @property
    def other_tokenizer(self) -> str | None:
        return None if self.tokenizer == "auto" else self.tokenizer
