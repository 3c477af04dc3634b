"""`shardline quantize`: writes a GPTQ or AWQ checkpoint, holding one decoder layer at a time."""
