"""Parts of the page, in a tab or in a host's frame."""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def confirm(page, name):
    button(page, f"{name}…").click()
    button(page.get_by_role("dialog"), name).click()


def badge(page):
    return page.locator(".heading .badge")


def change_state(page):
    return page.get_by_role("region", name="Its changes").locator(".badge")


def refusal(page):
    return page.get_by_role("dialog").get_by_role("alert")


def notice(page):
    return page.locator(".notice").last


def log_lines(page):
    return page.locator(".log-line")


def job_rows(page):
    return page.locator("a.job")


def fact(page, name):
    return page.locator(f".facts dt:text-is('{name}') + dd")
