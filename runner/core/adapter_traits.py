"""What follows from an adapter's name. The user's config and the resolved run's spec both answer from here."""


class AdapterTraits:
    """The properties of a kind of adapter, for a class that has its `name` and `dropout`."""

    name: str
    dropout: float

    @property
    def trains_base(self) -> bool:
        """True for full tuning. There is no adapter then, so the reference has to be a copy."""
        return self.name == "none"

    @property
    def tunes_prompt(self) -> bool:
        """True for prompt tuning."""
        return self.name == "prompt_tuning"

    @property
    def is_lora(self) -> bool:
        """True for every form of LoRA, DoRA and QLoRA among them."""
        return not (self.trains_base or self.tunes_prompt)

    @property
    def has_magnitudes(self) -> bool:
        """True for DoRA, whose magnitudes rescale each output of an adapted layer."""
        return self.name == "dora"

    @property
    def fits_stacks(self) -> bool:
        """True if the adapter can be applied to stacked expert weights, where peft has neither DoRA nor dropout."""
        return not (self.has_magnitudes or self.dropout)
