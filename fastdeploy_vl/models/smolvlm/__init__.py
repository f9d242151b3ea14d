"""SmolVLM, whose architecture is Idefics3."""
