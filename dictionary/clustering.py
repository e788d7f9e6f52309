"""k-means over Gram embeddings. Only upper triangles are stored, which halves the memory."""

import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

from patch_env.dictionary.gram import Embedding

_COLUMNS_PER_CHUNK = 4096


class _TrianglePacker:
    """Converts between embeddings shaped like `example` and vectors of their upper triangles."""

    def __init__(self, example: Embedding) -> None:
        self._indices = [torch.triu_indices(*matrix.shape).unbind() for matrix in example]
        self._sides = [len(matrix) for matrix in example]
        self._lengths = [len(rows) for rows, _ in self._indices]

    def pack(self, embedding: Embedding) -> Tensor:
        pairs = zip(embedding, self._indices, strict=True)
        return torch.cat([matrix.cpu()[indices] for matrix, indices in pairs])

    def unpack(self, vector: Tensor) -> Embedding:
        embedding = [vector.new_empty(side, side) for side in self._sides]
        triangles = vector.split(self._lengths)
        for matrix, (rows, columns), values in zip(
            embedding, self._indices, triangles, strict=True
        ):
            matrix[rows, columns] = values
            matrix[columns, rows] = values
        return embedding

    def compute_weights(self) -> Tensor:
        """Return the weight of each vector element that reproduces the authors' distances.

        They compare whole matrices, in which an off-diagonal element occurs twice. They also sum
        over positions where we average, and each VGG block has a quarter of the previous one's.
        """
        return torch.cat(
            [
                torch.where(rows == columns, 1, math.sqrt(2)) / 4**block
                for block, (rows, columns) in enumerate(self._indices)
            ]
        )


def cluster_embeddings(
    embeddings: Iterable[Embedding], max_embedding_count: int, cluster_count: int
) -> list[Embedding]:
    """Return the centroids of `cluster_count` clusters, or fewer if fewer embeddings differ."""
    remaining_embeddings = iter(embeddings)
    first_embedding = next(remaining_embeddings, None)
    if first_embedding is None:
        return []
    packer = _TrianglePacker(first_embedding)
    weights = packer.compute_weights()
    # Preallocated, because stacking a list of vectors would need the memory twice.
    vectors = torch.empty(max_embedding_count, len(weights))
    for row, embedding in enumerate(chain([first_embedding], remaining_embeddings)):
        vectors[row] = packer.pack(embedding)
    vectors = vectors[: row + 1]

    points = _reduce_dimensions(vectors, weights)
    distinct_count = len(np.unique(points.round(6), axis=0))
    k_means = KMeans(min(cluster_count, distinct_count), n_init=10, random_state=0)
    labels = k_means.fit_predict(points)
    membership = torch.from_numpy(labels == np.unique(labels)[:, None]).float()
    centroids = membership / membership.sum(1, keepdim=True) @ vectors
    return [packer.unpack(centroid) for centroid in centroids]


def _reduce_dimensions(vectors: Tensor, weights: Tensor) -> np.ndarray:
    """Return points [rows, rows] whose distances are proportional to the weighted vectors'."""
    inner_products = torch.zeros(len(vectors), len(vectors), dtype=torch.float64)
    for start in range(0, len(weights), _COLUMNS_PER_CHUNK):
        columns = slice(start, start + _COLUMNS_PER_CHUNK)
        weighted = vectors[:, columns].double() * weights[columns]
        inner_products += weighted @ weighted.T
    inner_products /= inner_products.max().clamp(min=1e-300)
    eigenvalues, eigenvectors = torch.linalg.eigh(inner_products)
    return (eigenvectors * torch.where(eigenvalues > 1e-10, eigenvalues, 0).sqrt()).numpy()
