CASES = {
    "kernels-need-packed-engine": (["engine=trl", "kernels.head=on"], ["engine=trl", "kernels.head=off"]),
    "fused-lora-needs-lora": (["adapter=dora", "kernels.lora=on"], ["adapter=qlora", "kernels.lora=on"]),
}
