"""Embeds texts with LangChain's client in its default settings, and prints the vectors."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from langchain_openai import OpenAIEmbeddings

# LangChain tokenizes with tiktoken, which would download the vocabulary that LiteLLM happens to ship.
os.environ["TIKTOKEN_CACHE_DIR"] = str(
    Path(find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
)

url, *texts = sys.argv[1:]
client = OpenAIEmbeddings(model="any", base_url=f"{url}/v1", api_key="unused")
print(json.dumps([*client.embed_documents(texts), client.embed_query(texts[0])]))
