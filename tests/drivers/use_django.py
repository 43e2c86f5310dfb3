"""Runs Django's own migrations and its ORM."""

import sys

import django
from django.apps import apps as registry
from django.conf import settings
from django.contrib.auth import authenticate
from django.core.management import call_command
from django.db import IntegrityError, transaction
from django.db.models import Count, F


def main(port: int) -> None:
    database = {
        "ENGINE": "django.db.backends.mysql",
        "HOST": "127.0.0.1",
        "PORT": port,
        "NAME": "commerce",
        "USER": "app",
        "PASSWORD": "app",
    }
    apps = ["auth", "contenttypes", "sessions", "sites", "flatpages"]
    settings.configure(
        DATABASES={"default": database},
        INSTALLED_APPS=[f"django.contrib.{app}" for app in apps],
        SECRET_KEY="for this test",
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
    call_command("migrate", "auth", "zero", verbosity=0)
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]))
