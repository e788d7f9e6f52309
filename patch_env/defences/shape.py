"""The shape-biased ResNet-50s (Geirhos et al.): torchvision's network, with other weights."""

_REPOSITORY_URL = "https://bitbucket.org/robert_geirhos/texture-vs-shape-pretrained-models/raw/"
_MIXED_DATA_URL = f"{_REPOSITORY_URL}60b770e128fffcbd8562a3ab3546c1a735432d03/resnet50_"
WEIGHTS = {
    "shape": f"{_MIXED_DATA_URL}train_45_epochs_combined_IN_SF-2a0d100e.pth.tar",
    "shape_sin": f"{_REPOSITORY_URL}6f41d2e86fc60566f78de64ecff35cc61eb6436f/"
    "resnet50_train_60_epochs-c8e5653e.pth.tar",
    "shape_finetuned": f"{_MIXED_DATA_URL}finetune_60_epochs_lr_decay_after_30_start_"
    "resnet50_train_45_epochs_combined_IN_SF-ca06340c.pth.tar",
}
