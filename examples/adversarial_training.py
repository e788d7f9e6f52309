"""Adversarial training against patches: each batch is attacked with the weights of that step."""

import sys

import timm
import torch
from torch.nn.functional import cross_entropy
from torchvision import datasets, transforms

import patch_env


def train(model, loader, epochs=3, learning_rate=1e-3, budget=8):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    for seed, (images, labels) in enumerate(batch for _ in range(epochs) for batch in loader):
        # The attack runs the model in eval mode, and changes neither its mode nor its gradients.
        attack = patch_env.attack_batch(images, model, labels, budget=budget, seed=seed)
        optimizer.zero_grad()
        cross_entropy(model(torch.cat([images, attack.images])), labels.repeat(2)).backward()
        optimizer.step()
        print(f"robust accuracy {(~attack.success & ~attack.already_wrong).float().mean():.0%}")


if __name__ == "__main__":  # The argument is a directory with one subdirectory for each class.
    augment = transforms.Compose([transforms.RandomResizedCrop(160), transforms.ToTensor()])
    dataset = datasets.ImageFolder(sys.argv[1], augment)
    network = timm.create_model("test_resnet.r160_in1k", True, num_classes=len(dataset.classes))
    model = torch.nn.Sequential(transforms.Normalize(0.5, 0.5), network)
    train(model, torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True))
