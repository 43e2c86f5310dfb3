"""Runs Django's own migrations and its ORM."""

import sys

import django
from django.apps import apps as registry
from django.conf import settings
from django.contrib.auth import authenticate
from django.core.management import call_command
from django.db import IntegrityError, transaction
from django.db.models import Count, F


def use_other_apps(user) -> None:
    from django.contrib.admin.models import ADDITION, LogEntry
    from django.contrib.flatpages.models import FlatPage
    from django.contrib.redirects.models import Redirect
    from django.contrib.sessions.backends.db import SessionStore
    from django.contrib.sites.models import Site

    sites = [Site.objects.create(domain=f"{n}.invalid") for n in range(6)]
    page = FlatPage.objects.create(url="/about/", title="About")
    page.sites.add(*sites)
    page.sites.add(*sites[:3])
    for number in range(12):
        moved = {"site": sites[number % 2], "old_path": f"/{number % 3}/"}
        print(
            Redirect.objects.update_or_create({"new_path": f"/{number}/"}, **moved)[1]
        )
        LogEntry.objects.create(user=user, action_flag=ADDITION, object_repr=number)
    print(sites[0].delete(), user.delete(), page.sites.count())
    print(list(Redirect.objects.values_list("site__domain", "old_path", "new_path")))
    session = SessionStore()
    session["cart"] = [1, 2]
    session.save()
    session.cycle_key()
    print(SessionStore(session.session_key)["cart"])
    call_command("clearsessions")


def main(port: int) -> None:
    database = {
        "ENGINE": "django.db.backends.mysql",
        "HOST": "127.0.0.1",
        "PORT": port,
        "NAME": "commerce",
        "USER": "app",
        "PASSWORD": "app",
    }
    apps = [
        "auth",
        "contenttypes",
        "sessions",
        "sites",
        "flatpages",
        "redirects",
        "admin",
    ]
    settings.configure(
        DATABASES={"default": database},
        INSTALLED_APPS=[f"django.contrib.{app}" for app in apps],
        SECRET_KEY="for this test",
        SITE_ID=1,
    )
    django.setup()
    call_command("migrate", verbosity=0)
    call_command("migrate", "--check", verbosity=0)

    from django.contrib.auth.models import Group, Permission, User

    # Four for each model. Those of later apps are added under a unique key.
    assert Permission.objects.count() == 4 * len(registry.get_models())
    ann = User.objects.create_user("ann", password="secret")
    User.objects.bulk_create(User(username=f"user{n}") for n in range(20))
    staff = Group.objects.create(name="staff")
    staff.permissions.set(Permission.objects.filter(codename__startswith="view_"))
    staff.user_set.add(ann, *User.objects.filter(username__endswith="7"))
    assert authenticate(username="ann", password="secret").has_perm("auth.view_user")
    assert Group.objects.annotate(size=Count("user")).get().size == 3

    with transaction.atomic():
        User.objects.select_for_update().get(pk=ann.pk)
        assert User.objects.filter(groups=staff).update(last_name=F("username")) == 3
        try:
            with transaction.atomic():
                Group.objects.create(name="undone")
                User.objects.create(username="ANN")
        except IntegrityError:
            pass
    assert [group.name for group in Group.objects.all()] == ["staff"]
    assert User.objects.exclude(last_name="").delete()[1]["auth.User"] == 3
    print(list(Permission.objects.order_by("codename").values_list("codename")))
    print(list(User.objects.order_by("username").values_list("username", "last_name")))
    use_other_apps(User.objects.get(username="user1"))
    if "--keep" not in sys.argv:
        call_command("migrate", "auth", "zero", verbosity=0)
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
