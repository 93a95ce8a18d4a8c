"""LoRA adapters as peft saves them: reading, checking and turning them into changes to a model."""
