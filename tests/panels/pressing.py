"""Using panels without a browser."""

import html
import re


def text_of(markup):
    return html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]+>", "", markup))


def press(*buttons):
    for button in buttons:
        assert not button.disabled and button.layout.display != "none"
        button.click()


def open_tab(panel, title):
    assert title in panel._tabs.titles
    panel._tabs.widget.selected_index = list(panel._tabs.pages).index(title)
    return panel._tabs
