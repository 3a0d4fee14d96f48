"""A sentence embedder: an encoder, mean pooling and normalisation."""

import torch
from transformers import AutoModel


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        summed = (tokens * attention_mask.unsqueeze(-1)).sum(dim=1)
        return {"embedding": torch.nn.functional.normalize(summed)}


def build(batch_size):
    model = Embedder()
    ids = torch.randint(model.encoder.config.vocab_size, (batch_size, 64))
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
