"""OpenAI's routes. Each reads its body, asks the model, and writes the answer in that route's format."""
