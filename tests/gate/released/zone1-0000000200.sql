SET @MYSQLDUMP_TEMP_LOG_BIN = @@SESSION.SQL_LOG_BIN;
SET @@SESSION.SQL_LOG_BIN= 0;
SET @@GLOBAL.GTID_PURGED=/*!80000 '+'*/ 'd420d8df-0376-11f2-8364-02fc00000001:1-25';

CREATE DATABASE /*!32312 IF NOT EXISTS*/ `commerce` /*!40100 DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci */ /*!80016 DEFAULT ENCRYPTION='N' */;

USE `commerce`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!50503 SET character_set_client = utf8mb4 */;
CREATE TABLE `t` (
  `id` bigint NOT NULL AUTO_INCREMENT,
  `v` int DEFAULT NULL,
  PRIMARY KEY (`id`),
  KEY `v` (`v`)
) ENGINE=InnoDB AUTO_INCREMENT=6 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `t` VALUES (1,1),(2,2),(3,3),(5,5);

CREATE DATABASE /*!32312 IF NOT EXISTS*/ `_shardgate` /*!40100 DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci */ /*!80016 DEFAULT ENCRYPTION='N' */;

USE `_shardgate`;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!50503 SET character_set_client = utf8mb4 */;
CREATE TABLE `checkpoint` (
  `source` varbinary(65) NOT NULL,
  `flow` varbinary(64) NOT NULL,
  `writer` bigint unsigned NOT NULL,
  `state` longblob NOT NULL,
  PRIMARY KEY (`source`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `checkpoint` VALUES (0x30,0x30343466316231662F32,13896459278706842815,0x7B22666F726D6174223A312C2273657175656E6365223A312C22706F736974696F6E223A7B226774696473223A2264333665613037332D303337362D313166322D383863392D3032666330303030303030313A312D3138227D2C22636F7079696E67223A66616C73652C22726F7773223A302C22657374696D617465645F726F7773223A307D);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!50503 SET character_set_client = utf8mb4 */;
CREATE TABLE `deferred` (
  `name` varbinary(192) NOT NULL,
  `clauses` longblob NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
/*!40101 SET character_set_client = @saved_cs_client */;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!50503 SET character_set_client = utf8mb4 */;
CREATE TABLE `journal` (
  `keyspace` varbinary(64) NOT NULL,
  `id` bigint unsigned NOT NULL,
  `journal` json NOT NULL,
  PRIMARY KEY (`keyspace`,`id`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_0900_ai_ci;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `journal` VALUES (0x636F6D6D65726365,2,'{\"id\": 2, \"format\": 1, \"sources\": [\"-80\", \"80-\"], \"targets\": [[\"0\", \"d36ea073-0376-11f2-88c9-02fc00000001:1-17\"]], \"keyspace\": \"commerce\", \"workflow\": \"w_reverse\"}');
SET @@SESSION.SQL_LOG_BIN = @MYSQLDUMP_TEMP_LOG_BIN;
