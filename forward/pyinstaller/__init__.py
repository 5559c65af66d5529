"""PyInstaller finds the hook in this folder by an entry point, and so needs no flags for this package."""


def hook_folders() -> list[str]:
    return list(__path__)
