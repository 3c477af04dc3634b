"""Retrieves with one model and answers with another, in LangChain, and prints the answer."""

import sys

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

NOTES = [
    "The bakery in Mill Lane closes on Mondays.",
    "The ferry to the island sails only on Tuesdays.",
    "The library lends bicycles on Fridays.",
]
server = {"base_url": f"{sys.argv[1]}/v1", "api_key": "unused"}
embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **server)
retriever = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(search_kwargs={"k": 1})
prompt = ChatPromptTemplate.from_template("{note}\n\nAnswer in one sentence: {question}")
inputs = {"note": retriever | (lambda found: found[0].page_content), "question": RunnablePassthrough()}
chain = inputs | prompt | ChatOpenAI(model="chat", temperature=0, max_tokens=30, **server)
print(chain.invoke("On which day can I take the boat?").content)
