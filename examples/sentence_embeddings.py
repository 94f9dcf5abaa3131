"""Sentence embeddings from a padded batch: one vector for each sentence, whatever the padding."""

import mlx.core as mx
import mlx.nn as nn

import mlxpool

SENTENCES = [
    "the cat sat on the mat",
    "the old cat sat on the warm mat",
    "markets fell sharply",
    "markets fell again on monday",
]
PAD, WIDTH = 0, 64


class Encoder(nn.Module):
    """An untrained stand-in for BERT, with the pooling of sentence-transformers."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, num_heads=4)
        self.pool = mlxpool.nn.MaskedPool("mean")

    def __call__(self, tokens: mx.array) -> mx.array:
        mask = tokens != PAD
        states = self.layer(self.embedding(tokens), mask[:, None, None, :])
        vectors = self.pool(states, mask)  # (sentences, tokens, WIDTH) to (sentences, WIDTH)
        return vectors / mx.linalg.norm(vectors, axis=1, keepdims=True)


mx.random.seed(0)
words = ["<pad>", *sorted(set(" ".join(SENTENCES).split()))]
rows = [[words.index(word) for word in sentence.split()] for sentence in SENTENCES]
longest = max(map(len, rows))
encoder = Encoder(len(words))
embeddings = encoder(mx.array([row + [PAD] * (longest - len(row)) for row in rows]))

similarities = embeddings @ embeddings.T - 2 * mx.eye(len(rows))
for sentence, nearest in zip(SENTENCES, similarities.argmax(1).tolist(), strict=True):
    print(f"{sentence!r} is nearest to {SENTENCES[nearest]!r}")

alone = encoder(mx.array([rows[2]]))[0]
print(f"Padding moved the shortest sentence's vector by {mx.abs(alone - embeddings[2]).max():.3f}")
