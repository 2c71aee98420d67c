"""ZeRO through DeepSpeed, which is imported only when training starts."""
