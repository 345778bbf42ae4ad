"""An OpenAI-compatible server, with depth per request."""
