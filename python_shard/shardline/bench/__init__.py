"""`shardline bench`: a load test for any OpenAI-compatible server."""
