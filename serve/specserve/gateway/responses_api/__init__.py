"""/v1/responses, without stored state. A request becomes a chat, and its answer becomes output items."""
