<?php

// Uses the demo's shop through PDO, with its own prepares and with the server's.

declare(strict_types=1);

foreach ([true, false] as $emulates) {
    $city = $emulates ? 'Emden' : 'Ems';
    $options = [PDO::ATTR_EMULATE_PREPARES => $emulates];
    $pdo = new PDO("mysql:host=127.0.0.1;port=$argv[1];dbname=commerce;charset=utf8mb4", 'app', 'app', $options);
    $pdo->beginTransaction();
    $insert = $pdo->prepare('insert into customer (email, city) values (:email, :city)');
    $expected = [];
    foreach (range(1, 8) as $number) {
        $insert->execute(['email' => "zoë'$number@$city", 'city' => $city]);
        $expected[] = [(int) $pdo->lastInsertId(), "zoë'$number@$city"];
    }
    $pdo->commit();
    $read = $pdo->prepare('select id, email from customer where city = ? order by email');
    $read->execute([$city]);
    $one = $pdo->prepare('select id, email from customer where id = ?');
    $one->execute([$expected[3][0]]);
    if ([$read->fetchAll(PDO::FETCH_NUM), $one->fetchAll(PDO::FETCH_NUM)] !== [$expected, [$expected[3]]]) {
        throw new AssertionError("wrong rows in $city");
    }
    try {
        $insert->execute(['email' => $expected[0][1], 'city' => $city]);
        throw new AssertionError('a duplicate was stored');
    } catch (PDOException $error) {
        if ($error->getCode() !== '23000') {
            throw $error;
        }
    }
}
echo "done\n";
