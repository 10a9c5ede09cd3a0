"""World models: Dreamer, TIA and Inverse-Dreamer. They differ only in the model's loss."""
