import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.HashSet;
import java.util.Set;

/** Uses the demo's shop through either Connector/J. It takes the port, and `mysql` or `mariadb`. */
public class UseConnectorJ {
  public static void main(String[] arguments) throws SQLException {
    String maker = arguments[1];
    String url = "jdbc:" + maker + "://127.0.0.1:" + arguments[0] + "/commerce?user=app&password=app&";
    String[] all = {"useServerPrepStmts", "rewriteBatchedStatements", "useCompression", "useCursorFetch"};
    for (String options : all) {
      try (Connection connection = DriverManager.getConnection(url + options + "=true")) {
        use(connection, maker + options);
      }
    }
    try (Connection connection = DriverManager.getConnection(url.replace("commerce", "commerce@primary"))) {
      String catalog = connection.getCatalog();
      expect(true, connection.getMetaData().getTables(catalog, null, "orders", null).next());
      expect(true, connection.getMetaData().getColumns("commerce@primary", null, "orders", "sku").next());
      expect(true, connection.getMetaData().getPrimaryKeys("commerce@primary", null, "orders").next());
    }
    System.out.println("done");
  }

  private static void use(Connection connection, String city) throws SQLException {
    connection.setAutoCommit(false);
    PreparedStatement insert =
        connection.prepareStatement(
            "insert into customer (email, city) values (?, ?)", Statement.RETURN_GENERATED_KEYS);
    for (int number = 0; number < 300; number++) {
      insert.setString(1, "zo\u00eb" + number + "@" + city);
      insert.setString(2, city);
      insert.addBatch();
    }
    expect(300, insert.executeBatch().length);
    Set<Long> ids = new HashSet<>();
    for (ResultSet keys = insert.getGeneratedKeys(); keys.next(); ) {
      ids.add(keys.getLong(1));
    }
    PreparedStatement order =
        connection.prepareStatement(
            "insert into orders (customer_id, sku, quantity) values (?, 'tea', ?)");
    for (long id : ids) {
      order.setLong(1, id);
      order.setInt(2, 2);
      order.addBatch();
    }
    order.executeBatch();
    connection.commit();

    PreparedStatement report =
        connection.prepareStatement(
            "select count(distinct email), sum(quantity * price) from customer c"
                + " join orders on customer_id = c.id join product using (sku) where city = ?");
    report.setFetchSize(10);
    report.setString(1, city);
    ResultSet rows = report.executeQuery();
    expect(true, rows.next());
    expect("300 2700.00", rows.getLong(1) + " " + rows.getBigDecimal(2));
    expect("sum(quantity * price)", rows.getMetaData().getColumnLabel(2));

    PreparedStatement page =
        connection.prepareStatement("select email from customer order by id desc limit ?, ?");
    page.setInt(1, 2);
    page.setInt(2, 1);
    rows = page.executeQuery();
    expect(true, rows.next());
    expect("zo\u00eb297@" + city, rows.getString("email"));
    expect(true, connection.getMetaData().getPrimaryKeys("commerce", null, "orders").next());
  }

  private static void expect(Object expected, Object actual) {
    if (!expected.equals(actual)) {
      throw new AssertionError("expected " + expected + ", got " + actual);
    }
  }
}
