"""`jido load`: drive an OpenAI-compatible server, and find how many users it can take."""
