// Uses the demo's shop through go-sql-driver, with the server's prepares and with its own.
package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/go-sql-driver/mysql"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect(expected, actual any) {
	if expected != actual {
		panic(fmt.Sprintf("expected %v, got %v", expected, actual))
	}
}

func use(city string) {
	db := must(sql.Open("mysql", "app:app@tcp(127.0.0.1:"+os.Args[1]+")/commerce?parseTime=true&"+city))
	defer db.Close()
	const insert = "insert into customer (email, city) values (?, ?)"
	transaction := must(db.BeginTx(context.Background(), &sql.TxOptions{Isolation: sql.LevelReadCommitted}))
	var last int64
	for number := 0; number < 8; number++ {
		last = must(must(transaction.Exec(insert, fmt.Sprint("zoë", number, city), city)).LastInsertId())
	}
	expect(nil, transaction.Commit())

	var count int
	var email string
	var now time.Time
	expect(nil, db.QueryRow("select count(*), now() from customer where city = ?", city).Scan(&count, &now))
	expect(8, count)
	expect(nil, db.QueryRow("select email from customer where id = ?", last).Scan(&email))
	expect(fmt.Sprint("zoë", 7, city), email)

	var refusal *mysql.MySQLError
	_, err := db.Exec(insert, email, city)
	expect(true, errors.As(err, &refusal) && refusal.Number == 1062)
	brief, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	defer cancel()
	_, err = db.ExecContext(brief, "select sleep(600) from customer")
	expect(context.DeadlineExceeded, err)
	expect(nil, db.Ping())
}

func main() {
	use("interpolateParams=false")
	use("interpolateParams=true")
	fmt.Println("done")
}
