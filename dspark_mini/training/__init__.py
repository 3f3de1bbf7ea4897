"""From prompts to a trained drafter."""
