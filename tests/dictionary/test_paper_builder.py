from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.cluster import KMeans
from torch import nn
from torchvision.models import vgg as torchvision_vgg

from patch_env import InputError, Victim
from patch_env.dictionary.building import build_dictionary
from patch_env.dictionary.clustering import cluster_embeddings
from patch_env.dictionary.gram import GramExtractor
from patch_env.dictionary.paper import PaperBuilder, PaperSettings
from patch_env.dictionary.synthesis import synthesise_texture
from patch_env.victims.gradcam import compute_grad_cam, to_attention_maps


class NarrowVGG(nn.Module):
    """A VGG13 of six channels that always predicts class 1."""

    def __init__(self, batch_norm=False):
        super().__init__()
        self.features = torchvision_vgg.make_layers([6, 6, "M"] * 5, batch_norm)
        for layer in self.features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
        self.head = nn.Linear(6, 3)
        self.head.bias.data[1] = 99

    def forward(self, images):
        return self.head(self.features(images).mean((2, 3)))


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def vgg():
    return Victim(NarrowVGG(), mean=0.45, std=0.25, size=64)


@pytest.fixture
def images(tmp_path):
    """A directory with three images for each of classes 1 and 2."""
    rng = np.random.default_rng(0)
    for class_index in (1, 2):
        class_directory = tmp_path / f"images/{class_index}"
        class_directory.mkdir(parents=True)
        for number in range(3):
            pixels = rng.integers(0, 80 * (number + 1), (40, 50, 3), np.uint8)
            Image.fromarray(pixels).save(class_directory / f"{number}.png")
    return tmp_path / "images"


@pytest.fixture(scope="module")
def vgg19():
    model = nn.Sequential()
    model.features = torchvision_vgg.make_layers(torchvision_vgg.cfgs["E"])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return model


@pytest.mark.parametrize(
    ("layers", "expected_indices", "expected_length"),
    [("program", [1, 6, 11, 20, 29], 610_304), ("paper", [3, 8, 13, 22], 348_160)],
)
def test_vgg19s_layers_are_the_published_ones(vgg19, layers, expected_indices, expected_length):
    extractor = GramExtractor(Victim(vgg19, size=32, output="logits"), layers)
    assert extractor.layer_indices == expected_indices
    assert extractor.cam_layer is vgg19.features[35]
    image = torch.rand(3, 32, 32)
    embedding, _ = extractor.embed_image(image)
    assert sum(matrix.numel() for matrix in embedding) == expected_length
    pooled = nn.functional.avg_pool2d(vgg19.features[:4](image), 2)
    expected_features = vgg19.features[5 : expected_indices[1] + 1](pooled)
    torch.testing.assert_close(extractor.extract_features(image)[1], expected_features)


def test_the_loss_is_the_authors(vgg):
    extractor = GramExtractor(vgg)
    texture = torch.rand(3, 64, 64)
    target, _ = extractor.embed_image(torch.rand(3, 64, 64))
    expected = 0
    for feature_map, matrix in zip(extractor.extract_features(texture), target, strict=True):
        features = feature_map.flatten(1)
        channel_count, position_count = features.shape
        error = (features @ features.T - matrix * position_count).square().sum()
        expected += 1e6 / 5 * error / (4 * channel_count**2 * position_count**2)
    torch.testing.assert_close(extractor.compute_loss(texture, target), expected, rtol=1e-4, atol=0)


def test_a_source_in_training_mode_keeps_its_batch_norm_statistics():
    model = NarrowVGG(batch_norm=True)
    GramExtractor(Victim(model, size=64)).extract_features(torch.rand(3, 64, 64))
    assert model.features[1].num_batches_tracked == 0


def test_grad_cam_marks_the_region_of_the_top_class():
    model = nn.Sequential(nn.AvgPool2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = torch.zeros(1, 3, 32, 32)
    images[0, 2, 8:16, 24:] = 1
    images[0, 0, :8, :8] = 0.5
    (cam,), (prediction,) = compute_grad_cam(Victim(model, output="logits"), images)
    assert prediction == 2
    assert cam.nonzero().tolist() == [[1, 3]]


def test_a_constant_grad_cam_map_keeps_every_position():
    assert to_attention_maps(torch.zeros(1, 4, 4), (32, 32)).eq(1).all()


def test_clusters_equal_those_of_k_means_on_the_full_matrices():
    def sample_embedding(centre):
        matrices = [matrix + 0.1 * torch.randn_like(matrix) for matrix in centre]
        return [matrix + matrix.T for matrix in matrices]

    def flatten_embeddings(embeddings):
        rows = [torch.cat([first.flatten(), second.flatten() / 4]) for first, second in embeddings]
        return torch.stack(rows).numpy()

    centres = [[torch.randn(3, 3), torch.randn(5, 5)] for _ in range(4)]
    embeddings = [sample_embedding(centre) for centre in centres * 5]
    k_means = KMeans(4, n_init=10, random_state=0).fit(flatten_embeddings(embeddings))
    centroids = flatten_embeddings(cluster_embeddings(iter(embeddings), 25, 4))
    expected = sorted(k_means.cluster_centers_.tolist())
    assert np.allclose(sorted(centroids.tolist()), expected, atol=1e-5)


def test_both_schedules_lower_the_loss_and_the_default_does_so_faster(vgg):
    extractor = GramExtractor(vgg)
    target, _ = extractor.embed_image(torch.rand(3, 64, 64) / 2)
    compute_loss = partial(extractor.compute_loss, target=target)

    def compute_final_loss(schedule, step_count):
        rng = np.random.default_rng(0)
        texture = synthesise_texture(vgg, compute_loss, 32, schedule, step_count, rng)
        assert texture.equal(texture.clamp(0, 1))
        return compute_loss(texture)

    adam_loss = compute_final_loss("adam", 40)
    assert adam_loss < compute_final_loss("adam", 1)
    assert compute_final_loss("annealed", 40) < adam_loss


def test_unreadable_and_too_few_images_are_logged(vgg, images, tmp_path, caplog):
    (images / "1/broken.jpg").write_text("not an image")
    Image.new("L", (64, 64)).save(images / "1/black.png")
    builder = PaperBuilder(PaperSettings(images=images, source=vgg, count=5, size=32, steps=3))
    textures = build_dictionary(builder, [1], tmp_path / "out").load_textures(1)
    assert textures.unique(dim=0).shape == (5, 3, 32, 32)
    assert "broken.jpg cannot be read" in caplog.text
    assert "share 4 clusters" in caplog.text


def test_a_class_without_a_correctly_classified_image_raises(vgg, images, tmp_path):
    builder = PaperBuilder(PaperSettings(images=images, source=vgg))
    with pytest.raises(InputError, match="classifies correctly; none of 3 is"):
        build_dictionary(builder, [2], tmp_path / "out")


def test_a_source_that_is_not_a_vgg_raises(images):
    with pytest.raises(InputError, match="source must be a VGG"):
        PaperBuilder(PaperSettings(images=images, source=nn.Flatten()))
