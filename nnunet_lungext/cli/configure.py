"""`lungext configure`."""

import argparse
from typing import Any

from nnunet_lungext.errors import LungextError
from nnunet_lungext.files import parse_json
from nnunet_lungext.settings import PAPER_PRESETS


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"'{text}' is not KEY=VALUE")
    try:
        return key, parse_json(value, f"The value of {key}")
    except ValueError:
        return key, value
    except LungextError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset_id", metavar="ID", type=int, help="a dataset that has been planned")
    parser.add_argument("name", metavar="NAME", help="the new configuration, as nnUNetv2_train will take it")
    parser.add_argument(
        "--from", dest="base", help="the configuration to inherit (default: 3d_fullres, or the preset's)"
    )
    parser.add_argument("--preset", choices=["small", *PAPER_PRESETS])
    parser.add_argument(
        "--set",
        dest="settings",
        metavar="KEY=VALUE",
        type=_setting,
        nargs="+",
        action="extend",
        default=[],
        help="such as epochs=200 seed=1 spacing=3,1.4,1.4",
    )
    parser.add_argument("-p", dest="plans_name", metavar="PLANS", default="nnUNetPlans", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since it loads torch and --help should not.
    from nnunet_lungext.planning.configure import configure

    configuration = configure(
        arguments.dataset_id,
        arguments.name,
        base=arguments.base,
        preset=arguments.preset,
        settings=dict(arguments.settings),
        plans_name=arguments.plans_name,
    )
    print(f"Configuration '{arguments.name}' is ready.")
    shown = {key: configuration[key] for key in ("inherits_from", "spacing", "patch_size", "batch_size")}
    shown["features"] = configuration["architecture"]["arch_kwargs"].get("features_per_stage")
    shown |= {key: value for key, value in configuration.items() if key.startswith("lungext_")}
    for key, value in shown.items():
        print(f"  {key}: {value}")
    return 0
