"""The two formats that `torch.save` writes."""
