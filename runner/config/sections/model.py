"""The `model` section."""

from dataclasses import dataclass

from runner.core.options import option


@dataclass(kw_only=True)
class ModelConfig:
    """The model that training starts from, with its tokenizer and chat template."""

    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub id or a folder
    revision: str | None = option(None, source=True)  # a branch, tag or commit on the hub
    trust_remote_code: bool = option(False, source=True)  # run the Python files that come with the model

    # How text becomes tokens.
    # auto: that of `init_from` if it has one. None: that of `path`. The data's fingerprint holds its content.
    tokenizer: str | None = option("auto", source=True, incidental=True)
    chat_template: str | None = option(None, source=True)  # None: the tokenizer's own
    eos_token: str | None = option(None, source=True)
    pad_token: str | None = option(None, source=True)
    stop_tokens: list[str] = option(list, source=True)  # further tokens that end an answer

    # The tokens that the run adds to the vocabulary.
    new_tokens: list[str] = option(list)
    # Those of new_tokens that are part of a message's text, although the template writes them too.
    markup_tokens: list[str] = option(list)
    # Adds a chosen template's control tokens, and trains those that the model never learned.
    auto_tokens: bool = True

    # The forward pass.
    attention: str = option("auto", choices=("auto", "sdpa", "flex", "flash", "eager"), incidental=True)
    # These two make the result depend on how rows are packed, so they are off unless asked for.
    keep_dropout: bool = False
    router_aux_loss_coef: float = option(0.0, at_least=0)

    @property
    def other_tokenizer(self) -> str | None:
        return None if self.tokenizer == "auto" else self.tokenizer
