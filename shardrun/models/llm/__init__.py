"""`llm:NAME`: language and vision-language models, through the OpenAI protocol."""
