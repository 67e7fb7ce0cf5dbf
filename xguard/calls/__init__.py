"""The public calls: `fit`, `forecast` and `assimilate`, and what they share."""
