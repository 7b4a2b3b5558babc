GPTQ = {"model": {"quantization_config": {"quant_method": "gptq"}}}

CASES = {
    "gptq-mismatch": (["adapter=qlora"], ["adapter=gptq_lora"], GPTQ),
    "qat-on-quantized": (["qat.enabled=true", "adapter=qlora"], ["qat.enabled=true", "adapter=lora"]),
    "qat-settings": (
        ["qat.enabled=true", "qat.start_step=6", "train.max_steps=5"],
        ["qat.enabled=true", "qat.start_step=5", "train.max_steps=5"],
    ),
}
