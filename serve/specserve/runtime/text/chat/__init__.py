"""From a request's messages and tools to the text of its prompt, through the model's chat template."""
