<?php

// Uses the demo's shop through mysqlnd, with compression and a cursor over both shards.

declare(strict_types=1);

function expect(mixed $expected, mixed $actual): void
{
    if ($expected !== $actual) {
        throw new AssertionError(var_export([$expected, $actual], true));
    }
}

$link = mysqli_init();
$link->real_connect('127.0.0.1', 'app', 'app', 'commerce', (int) $argv[1], null, MYSQLI_CLIENT_COMPRESS);
$long = str_repeat('z', 200000);
expect($long, $link->query("select '$long' from customer where id = 4")->fetch_row()[0]);

$statement = $link->prepare('select id from customer where id <= ? order by id');
$statement->attr_set(MYSQLI_STMT_ATTR_CURSOR_TYPE, MYSQLI_CURSOR_TYPE_READ_ONLY);
foreach ([0 => [], 5 => [1, 2, 3, 4, 5]] as $last => $expected) {
    $statement->execute([$last]);
    $statement->bind_result($id);
    for ($ids = []; $statement->fetch(); $ids[] = $id) {
        $link->query('do 0');
    }
    expect($expected, $ids);
}
echo "done\n";
