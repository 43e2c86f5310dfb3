"""Runs MediaWiki's installer and maintenance scripts, and asks its API what they have left."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WIKI = os.environ.get("MEDIAWIKI", "/usr/share/mediawiki")
# It fails a request that the database has failed, and prints the others' answers.
ASK = """
foreach (json_decode(getenv('REQUESTS'), true) as $parameters) { \
    $api = new ApiMain(new FauxRequest($parameters + ['action' => 'query'])); \
    $api->execute(); \
    echo json_encode($api->getResult()->getResultData('query', ['Strip' => 'all'])), "\\n"; }
"""
REQUESTS = [
    {"list": "allpages", "aplimit": "50"},
    {"list": "allusers", "auprop": "editcount|groups|blockinfo", "aulimit": "1"},
    {"list": "allusers", "auprop": "editcount|groups"},
    {"list": "allcategories", "acprop": "size"},
    {"list": "categorymembers", "cmtitle": "Category:Odd", "cmprop": "title"},
    {"list": "backlinks", "bltitle": "Day 2"},
    {"list": "embeddedin", "eititle": "Template:Box", "eilimit": "50"},
    {"list": "recentchanges", "rcprop": "title|user|sizes", "rclimit": "50"},
    {"list": "logevents", "leprop": "title|type|user", "lelimit": "50"},
    {"list": "usercontribs", "ucuser": "Ann", "ucprop": "title|size"},
    {"list": "blocks", "bkprop": "user|by"},
    {"list": "search", "srsearch": "snow", "srwhat": "text", "srprop": "size"},
    {"list": "querypage", "qppage": "Wantedpages"},
    {
        "titles": "Day 1",
        "prop": "revisions|links",
        "rvprop": "user|size",
        "rvlimit": "9",
    },
    {"meta": "siteinfo", "siprop": "statistics"},
]


def main(port: int, folder: Path) -> None:
    settings = folder / "LocalSettings.php"
    environment = os.environ | {
        "MW_CONFIG_FILE": str(settings),
        "REQUESTS": json.dumps(REQUESTS),
    }

    def run(script: str, *arguments: str, text: str = "") -> str:
        words = ["php", f"{WIKI}/maintenance/{script}.php", *arguments]
        done = subprocess.run(
            words,
            input=text,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    database = (
        f"--dbserver=127.0.0.1:{port} --dbname=commerce --dbuser=app --dbpass=app"
    )
    site = (
        "--server=http://wiki.invalid --scriptpath= --pass=a-long-password Wiki Admin"
    )
    run("install", f"--confpath={folder}", *database.split(), *site.split())
    with settings.open("a") as file:
        file.write(f"$wgCacheDirectory = '{folder}'; $wgShowExceptionDetails = true;\n")
    run("update", "--quick")
    for name in ["Ann", "Bo"]:
        run("createAndPromote", name, "another-long-password")
    run("edit", "Template:Box", text="Box of {{{1}}} [[Category:Boxed]]")
    for day in range(1, 9):
        text = f"[[Day {day + 1}]] {{{{Box|{day}}}}} [[Category:{['Even', 'Odd'][day % 2]}]]"
        run("edit", "--user", ["Ann", "Bo"][day % 2], f"Day {day}", text=text)
    run("edit", "--user", "Ann", "Day 1", text="Much snow. [[Day 2]] [[Night]]")
    run("edit", "Template:Box", text="Bag of {{{1}}} [[Category:Bagged]]")
    run("moveBatch", text="Day 3|Third day\n")
    run("deleteBatch", text="Day 4\nDay 6\n")
    run("undelete", "Day 6")
    run("protect", "Day 7")
    run("blockUsers", text="Bo\n")
    run("runJobs")
    run("refreshLinks")
    run("rebuildtextindex")
    run("updateSpecialPages")
    run("initSiteStats", "--update")
    run("cleanupEmptyCategories", "--force")
    run("runJobs")
    answers = run("eval", text=ASK.replace("\\\n", ""))
    assert answers.count('{"') >= len(REQUESTS), answers
    print(answers)
    print(run("dumpBackup", "--full", "--quiet").count("<revision>"))
    print("done")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(int(sys.argv[1]), Path(name))
