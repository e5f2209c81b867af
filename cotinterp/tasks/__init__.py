"""Questions, generated tasks with known steps, hints, and the prompts made from them."""
