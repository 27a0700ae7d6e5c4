"""Runs the user's agent, and serves it the model through OpenAI's and Anthropic's APIs."""
