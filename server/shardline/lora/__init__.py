"""LoRA adapters as peft saves them: reading, checking and turning them into weights for a back end."""
