"""A server for OpenAI's and Anthropic's APIs, with depth per request."""
