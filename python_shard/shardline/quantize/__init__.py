"""`shardline quantize`: writes a GPTQ or AWQ checkpoint, holding one block of the model at a time."""
