"""The `compat` section, which `runner.config.migrations` sets for stored runs. It is not offered to new ones."""

from dataclasses import dataclass

# These say how a stored run read its own files, so they do not hold for other data.
DATA_KEYS = ("guess_encoding", "unread_feedback", "literal_chats", "exact_split", "unread_images", "unnamed_classes")


@dataclass(kw_only=True)
class CompatConfig:
    """Behaviour that an earlier release had, and that a run which it stored must keep to go on as it began."""

    # peft decides which tensors of the adapter in `init_from` load, and its base is not quantized as it was trained.
    unchecked_start: bool = False
    # Data files that are not Unicode are read as Windows-1252, instead of being refused.
    guess_encoding: bool = False
    # Rewards read thoughts as answers, and columns as they print.
    verbatim_rewards: bool = False
    # Scores, ranks and thumbs in a file are not read, and a label judges only the last answer of its chat.
    unread_feedback: bool = False
    # A provider's request or log is read as any other columns, and no ids are made up for tool calls.
    literal_chats: bool = False
    # Only rows with exactly the same prompt stay on one side of the split, and an evaluation source is taken whole.
    exact_split: bool = False
    # Neither images nor the model's processor are read. So a row with an image is malformed, a column of images beside
    # raw text is ignored, and a chat template that only the processor has is not used, not even for text.
    unread_images: bool = False
    # A `datasets.ClassLabel` judges an answer by its number, even if its names say that class 0 is the good one.
    unnamed_classes: bool = False
