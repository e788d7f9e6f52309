"""`patchattack dictionary build | import | show`."""

import pkgutil
from argparse import Namespace, _SubParsersAction
from pathlib import Path
from typing import TYPE_CHECKING

from patch_env.errors import InputError
from patch_env.inputs.classes import IMAGENET, Classes, get_imagenet_classes

if TYPE_CHECKING:
    from patch_env.dictionary.builder import Builder

# Named rather than imported, so that --help does not wait for torch.
BUILDERS = {
    "transfer": "patch_env.dictionary.transfer:TransferBuilder",
    "paper": "patch_env.dictionary.paper:PaperBuilder",
    "advpatch": "patch_env.dictionary.advpatch:AdvPatchBuilder",
    "lavan": "patch_env.dictionary.advpatch:LavanBuilder",
}
_DEFAULT_SHOWN_CLASS_COUNT = 40
_THUMBNAIL_SIDE = 96


def add_commands(commands: _SubParsersAction) -> None:
    parser = commands.add_parser("dictionary", help="build, import or show texture dictionaries")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    build_parser = actions.add_parser("build", help="build a dictionary, or resume a build")
    add = build_parser.add_argument
    add("--classes", nargs="+", help="indices, names or 'all'; paper's default: all in --images")
    add("--out", type=Path, required=True, help="the dictionary's directory")
    add("--method", choices=BUILDERS, default="transfer")
    add("--source", nargs="+", help="surrogate models, named like victims")
    add("--images", help="a directory of class images; not for transfer")
    add("--count", type=int, help="textures for each class")
    add("--steps", type=int)
    add("--size", type=int, help="paper: the textures' side")
    add("--layers", choices=("program", "paper"), help="paper: whose choice of Gram layers")
    add("--optimiser", choices=("annealed", "adam"), help="paper: adam is the published schedule")
    add("--victim", help="paper: whose classes --images has, if not ImageNet's")
    add("--area", type=float, help="advpatch, lavan: the patch's fraction of the image")
    add("--seed", type=int)
    add("--device")
    build_parser.set_defaults(run=_build_dictionary)

    import_parser = actions.add_parser("import", help="convert the PatchAttack authors' files")
    import_parser.add_argument("directory", help="their TextureDict or AdvPatchDict")
    import_parser.add_argument("--out", type=Path, required=True)
    import_parser.set_defaults(run=_import_dictionary)

    show_parser = actions.add_parser("show", help="draw the textures as an image grid")
    add = show_parser.add_argument
    add("dictionary", nargs="?", help="default: the default dictionary")
    add("--classes", nargs="+", help=f"default: the first {_DEFAULT_SHOWN_CLASS_COUNT}")
    add("--out", type=Path, default=Path("dictionary.png"))
    show_parser.set_defaults(run=_show_dictionary)


def _parse_classes(arguments: list[str] | None, classes: Classes) -> list[int]:
    """Return the class indices that the values of --classes refer to."""
    if arguments is None:
        raise InputError("--classes is required: indices, names or 'all'")
    if arguments == ["all"]:
        return list(range(classes.count))
    names = []
    for argument in arguments:
        # Commas may separate indices, but they also occur in ImageNet's class names.
        is_index_list = argument.replace(",", "").isdecimal()
        names += argument.split(",") if is_index_list else [argument]
    return [classes.get_index(name, "--classes") for name in names if name]


def _create_builder(options: Namespace) -> Builder:
    """Create the builder of --method from the options that were passed."""
    method = options.method
    builder_type = pkgutil.resolve_name(BUILDERS[method])
    fields = builder_type.settings_type.model_fields
    values = {
        name: value
        for name, value in vars(options).items()
        if value is not None and name not in ("run", "method", "classes", "out", "source")
    }
    if options.source and "sources" in fields:
        values["sources"] = options.source
    elif options.source:
        if len(options.source) > 1:
            raise InputError(f"--source must be one model for --method {method}")
        values["source"] = options.source[0]
    for name in values:
        if name not in fields:
            raise InputError(f"--{name} does not apply to --method {method}")
    for name, field in fields.items():
        if field.is_required() and name not in values:
            raise InputError(f"--{name} is required for --method {method}")
    return builder_type(builder_type.settings_type(**values))


def _build_dictionary(options: Namespace) -> None:
    from patch_env.dictionary.building import build_dictionary

    builder = _create_builder(options)
    class_indices = builder.list_input_classes()
    if class_indices is None or options.classes not in (None, ["all"]):
        class_indices = _parse_classes(options.classes, builder.classes)
    build_dictionary(builder, class_indices, options.out)
    print(options.out)


def _import_dictionary(options: Namespace) -> None:
    from patch_env.dictionary.building import build_dictionary
    from patch_env.dictionary.importing import Importer

    importer = Importer(options.directory)
    build_dictionary(importer, importer.list_input_classes(), options.out)
    print(options.out)


def _show_dictionary(options: Namespace) -> None:
    from patch_env.image_grid import draw_image_grid
    from patch_env.inputs.images import save_png, to_pil
    from patch_env.spaces.shipped import open_dictionary

    dictionary = open_dictionary(options.dictionary)
    manifest = dictionary.manifest
    available_indices = dictionary.list_classes()
    if not available_indices:
        raise InputError(f"dictionary {dictionary.name} has no textures yet")
    is_imagenet = manifest.classes == IMAGENET
    classes = get_imagenet_classes() if is_imagenet else Classes(available_indices[-1] + 1)
    if options.classes is None:
        shown_indices = available_indices[:_DEFAULT_SHOWN_CLASS_COUNT]
    elif options.classes == ["all"]:
        shown_indices = available_indices
    else:
        shown_indices = _parse_classes(options.classes, classes)
    rows = []
    for class_index in shown_indices:
        first_image, *other_images = map(to_pil, dictionary.load_textures(class_index))
        caption = (
            f"{class_index} {classes.get_name(class_index)}" if is_imagenet else str(class_index)
        )
        rows.append([(first_image, caption), *((image, "") for image in other_images)])
    save_png(draw_image_grid(rows, _THUMBNAIL_SIDE), options.out)
    print(
        f"{dictionary.name}: {len(available_indices)} classes of {manifest.count} textures, method "
        f"{manifest.method}, sources {', '.join(manifest.sources) or 'unknown'}\n{options.out}"
    )
