name: prompts
